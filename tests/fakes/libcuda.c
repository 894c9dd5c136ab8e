// A CUDA driver whose GPUs keep their memory on the heap and their time on a made-up clock.
#include "scenario.h"
#include <dlfcn.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_PTX = 218, PTX_TOO_NEW = 222,
       NOT_FOUND = 500, UNKNOWN = 999 };

static int cards[16], visible;  // The card behind each ordinal.
static double now_seconds;
static int current_card = -1;

int cuGetErrorName(int code, const char **name) {
    *name = code == 2 ? "CUDA_ERROR_OUT_OF_MEMORY" : code == 46 ? "CUDA_ERROR_DEVICE_UNAVAILABLE"
          : code == 218 ? "CUDA_ERROR_INVALID_PTX" : code == 999 ? "CUDA_ERROR_UNKNOWN" : NULL;
    return *name ? 0 : INVALID_VALUE;
}

int cuDriverGetVersion(int *version) { MAY_FAIL; *version = number("FAKE_CUDA_VERSION"); return 0; }

int cuInit(unsigned flags) {
    MAY_FAIL;
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    visible = 0;
    for (; !list && visible < number("FAKE_COUNT"); visible++) cards[visible] = visible;
    for (char *end; list && visible < 16; list = end + (*end == ',')) {
        long card = strtol(list, &end, 10);
        if (end == list || card < 0 || card >= number("FAKE_COUNT")) break;
        cards[visible++] = card;
    }
    return visible ? 0 : NO_DEVICE;
}

int cuDeviceGetCount(int *count) { MAY_FAIL; *count = visible; return 0; }
int cuDeviceGet(int *device, int ordinal) { MAY_FAIL; *device = ordinal; return 0; }

int cuDeviceGetName(char *name, int size, int device) {
    MAY_FAIL;
    if (cards[device] == number("FAKE_BROKEN_CARD")) return UNKNOWN;
    snprintf(name, size, "%s", text("FAKE_NAME"));
    return 0;
}

int cuDeviceGetPCIBusId(char *id, int size, int device) {
    MAY_FAIL;
    snprintf(id, size, "0000:%02x:00.0", cards[device]);
    return 0;
}

int cuDeviceGetUuid(char *uuid, int device) { MAY_FAIL; memset(uuid, CARD_UUID + cards[device], 16); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { MAY_FAIL; *bytes = 8ull << 30; return 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    MAY_FAIL;
    switch (attribute) {
    case 13: *value = 1500000; return 0;
    case 16: *value = 8; return 0;
    case 18: *value = number("FAKE_INTEGRATED"); return 0;
    case 20: *value = number("FAKE_COMPUTE_MODE"); return 0;
    case 36: *value = 2000000; return 0;
    case 38: *value = 1 << 20; return 0;
    case 75: *value = number("FAKE_CAPABILITY"); return 0;
    case 76: *value = atoi(strchr(text("FAKE_CAPABILITY"), '.') + 1); return 0;
    }
    return INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(int **context, int device) { MAY_FAIL; *context = &cards[device]; return 0; }
int cuDevicePrimaryCtxRelease(int device) { MAY_FAIL; return 0; }
int cuCtxSetCurrent(int *context) { MAY_FAIL; current_card = context ? *context : -1; return 0; }

static int pushed_cards[8], pushes;
int cuCtxPushCurrent_v2(int *context) { MAY_FAIL; pushed_cards[pushes++] = current_card; current_card = *context; return 0; }
int cuCtxPopCurrent_v2(int **context) { current_card = pushed_cards[--pushes]; return 0; }

int cuCtxSynchronize(void) { MAY_FAIL; return 0; }

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total) {
    MAY_FAIL;
    *free_bytes = number("FAKE_FREE_BYTES");
    return cuDeviceTotalMem_v2(total, 0);
}

int cuMemAlloc_v2(void **address, size_t size) {
    MAY_FAIL;
    return size <= (size_t)number("FAKE_FREE_BYTES") && (*address = malloc(size)) ? 0 : OUT_OF_MEMORY;
}

int cuMemFree_v2(void *address) { free(address); return 0; }
int cuMemsetD8_v2(void *to, unsigned char byte, size_t size) { MAY_FAIL; memset(to, byte, size); return 0; }
int cuMemcpyHtoD_v2(void *to, void *from, size_t size) { MAY_FAIL; memcpy(to, from, size); return 0; }
int cuMemcpyDtoH_v2(void *to, void *from, size_t size) { MAY_FAIL; memcpy(to, from, size); return 0; }
int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t size, void *stream) { memcpy(to, from, size); return 0; }

// CUDA_MEMCPY2D, as cuda.h lays it out.
typedef struct { size_t x, y; int memory_type; void *host; char *device; void *array; size_t pitch; } CopySide;
typedef struct { CopySide from, to; size_t row_bytes, rows; } Copy2D;

int cuMemcpy2DAsync_v2(Copy2D *copy, void *stream) {
    MAY_FAIL;
    if (copy->from.memory_type != 2 || copy->to.memory_type != 2) return INVALID_VALUE;
    for (size_t row = 0; row < copy->rows; row++)
        memcpy(copy->to.device + row * copy->to.pitch, copy->from.device + row * copy->from.pitch, copy->row_bytes);
    return 0;
}

int cuEventCreate(double **event, unsigned flags) { MAY_FAIL; *event = malloc(sizeof **event); return 0; }
int cuEventRecord(double *event, void *stream) { MAY_FAIL; *event = now_seconds; return 0; }
int cuEventSynchronize(double *event) { MAY_FAIL; return 0; }
int cuEventElapsedTime(float *ms, double *start, double *end) { MAY_FAIL; *ms = (*end - *start) * 1e3; return 0; }

typedef struct { char *ptx; int card; } Module;
typedef struct { char name[64], sums[8]; long multiply_adds; int card; } Kernel;

static const char *find_entry(const char *ptx, const char *name) {
    char heading[96];
    snprintf(heading, sizeof heading, ".entry %s(", name);
    return strstr(ptx, heading);
}

int cuModuleLoadData(Module **module, const char *ptx) {
    MAY_FAIL;
    int major, minor, cuda = number("FAKE_CUDA_VERSION");
    if (sscanf(strstr(ptx, ".version"), ".version %d.%d", &major, &minor) != 2) return INVALID_PTX;
    // CUDA 10.2 reads PTX 6.5. From CUDA 11.0 to 12.5, release x.y reads PTX (x - 4).y.
    if (major * 1000 + minor * 10 > (cuda == 10020 ? 6050 : cuda - 4000)) return PTX_TOO_NEW;
    if (find_entry(ptx, text("FAKE_REFUSED_KERNEL"))) return INVALID_PTX;
    *module = malloc(sizeof **module);
    **module = (Module){strdup(ptx), current_card};
    return 0;
}

// Adds one line's work per thread, going by the instruction's name alone and not by the manifest.
static void count_work(Kernel *kernel, const char *line) {
    char word[128] = "";
    int m, n, k;
    sscanf(line, "%*[ ]%127s", word);
    const char *shape = strrchr(word, 'm');
    while (shape && shape > word && sscanf(shape, "m%dn%dk%d", &m, &n, &k) != 3) shape--;
    if (!strncmp(word, "fma.rn.", 7)) {
        kernel->multiply_adds += strstr(word, "x2") ? 2 : 1;
        snprintf(kernel->sums, sizeof kernel->sums, "%.3s", word + 7);
    } else if (!strncmp(word, "dp4a", 4)) {
        kernel->multiply_adds += 4;
        strcpy(kernel->sums, "s32");
    } else if (shape && shape > word) {
        kernel->multiply_adds += m * n * k / (strncmp(word, "wgmma", 5) ? 32 : 128);
        strcpy(kernel->sums, strstr(word, "s32") ? "s32" : strstr(word, "f64") ? "f64" : "f32");
    }
}

int cuModuleGetFunction(Kernel **result, Module *module, const char *name) {
    MAY_FAIL;
    const char *line = find_entry(module->ptx, name);
    if (!line) return NOT_FOUND;
    Kernel *kernel = *result = calloc(1, sizeof *kernel);
    snprintf(kernel->name, sizeof kernel->name, "%s", name);
    kernel->card = module->card;
    if (memmem(line, strcspn(line, "\n"), "passes)", 7))
        for (; *line != '}'; line = strchr(line, '\n') + 1) count_work(kernel, line);
    return 0;
}

// Stores what operands of one would give, shared among 16 sums.
static void store_sums(const Kernel *kernel, char *target, long passes) {
    float sum = kernel->multiply_adds * passes / 16.0;
    uint32_t bits;
    memcpy(&bits, &sum, 4);
    for (int i = 0; i < 16; i++) {
        if (!strcmp(kernel->sums, "f64")) ((double *)target)[i] = sum;
        if (!strcmp(kernel->sums, "f32")) ((float *)target)[i] = sum;
        if (!strcmp(kernel->sums, "s32")) ((int32_t *)target)[i] = sum;
        if (!strcmp(kernel->sums, "bf1")) ((uint16_t *)target)[i] = bits >> 16;
        if (!strcmp(kernel->sums, "f16")) ((uint16_t *)target)[i] = (bits >> 13) - ((127 - 15) << 10);
    }
}

// Only the microkernels do anything. Other kernels leave memory as it is.
int cuLaunchKernel(Kernel *kernel, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                   unsigned block_y, unsigned block_z, unsigned shared, void *stream, void ***arguments,
                   void **extra) {
    MAY_FAIL;
    if (kernel->card != current_card) return INVALID_VALUE;
    int wrong = !strcmp(kernel->name, text("FAKE_WRONG_KERNEL"));
    if (!strcmp(kernel->name, "copy")) {
        size_t size = 16ull * blocks * threads;
        memcpy(*arguments[1], *arguments[0], wrong ? size / 2 : size);
        now_seconds += 2.0 * size / number("FAKE_BYTES_PER_SECOND");
    } else if (!strcmp(kernel->name, "watch_clock")) {
        uint64_t *report = *arguments[0], span = *(uint64_t *)arguments[1];
        report[0] = span * number("FAKE_RIVAL_PERCENT") / 100;
        report[1] = span;
    } else if (kernel->multiply_adds) {
        long passes = *(unsigned *)arguments[2];
        for (unsigned thread = 0; thread < threads; thread++)
            store_sums(kernel, (char *)*arguments[1] + 512 * thread, passes - wrong);
        now_seconds += 2.0 * kernel->multiply_adds * passes * blocks * threads / number("FAKE_OPS_PER_SECOND");
    }
    return 0;
}

#ifndef CUDA_10
int cuDevicePrimaryCtxRelease_v2(int device) { MAY_FAIL; return 0; }

int cuDeviceGetUuid_v2(char *uuid, int device) {
    MAY_FAIL;
    memset(uuid, (number("FAKE_MIG") ? SLICE_UUID : CARD_UUID) + cards[device], 16);
    return 0;
}

// How cuda-bindings finds each function. Like a real driver, this has none from a later release.
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    char newer[128];
    snprintf(newer, sizeof newer, "%s_v2", name);
    *function = !strcmp(name, "cuDeviceGetUuid") && version < 11040 ? NULL : dlsym(self, newer);
    if (!*function) *function = dlsym(self, name);
    if (version > number("FAKE_CUDA_VERSION")) *function = NULL;
    if (status) *status = !*function;
    return 0;
}
#endif
