// VkFFT behind three C calls, out of place, with the fp16 that pyvkfft cannot reach. fft.py says how to build it.
#define VKFFT_BACKEND 1
#include "vkFFT.h"

struct Plan {
  VkFFTApplication app;
  CUdevice device;
  pfUINT source_bytes, target_bytes;
  void *source, *target;
};

extern "C" Plan* make_plan(int rank, const long* shape, long batch, int half, int real, void* source, void* target) {
  Plan* plan = new Plan{{}, 0, 0, 0, source, target};
  VkFFTConfiguration config = {};
  pfUINT inputs = 1, outputs = 1;
  for (int axis = 0; axis < rank; axis++) {
    const pfUINT size = config.size[axis] = shape[rank - 1 - axis];
    config.inputBufferStride[axis] = inputs *= size;
    config.bufferStride[axis] = outputs *= real && axis == 0 ? size / 2 + 1 : size;
  }
  plan->source_bytes = inputs * batch * (half ? 2 : 4) * (real ? 1 : 2);
  plan->target_bytes = outputs * batch * (half ? 4 : 8);
  cuCtxGetDevice(&plan->device);
  config.FFTdim = rank, config.numberBatches = batch, config.device = &plan->device;
  config.halfPrecision = half, config.performR2C = real, config.makeForwardPlanOnly = 1, config.isInputFormatted = 1;
  config.inputBuffer = &plan->source, config.buffer = &plan->target;
  config.inputBufferSize = &plan->source_bytes, config.bufferSize = &plan->target_bytes;
  return initializeVkFFT(&plan->app, config) ? nullptr : plan;
}

extern "C" int forward(Plan* plan) {
  VkFFTLaunchParams launch = {};
  return VkFFTAppend(&plan->app, -1, &launch);
}

extern "C" void free_plan(Plan* plan) {
  deleteVkFFT(&plan->app);
  delete plan;
}
