"""Reads a GPU's clock, power, temperature and load. It does not use CUDA, so any process may call it."""

from dataclasses import replace

from precadvisor.backends.cuda.jetson import THIS_JETSON, Jetson
from precadvisor.backends.cuda.nvml import Card
from precadvisor.core.devices import Gpu

POWER_CAP = "its power cap"
# NVML's other reasons, such as idleness and clocks chosen by the user, are not throttling.
_THROTTLE_BITS = {
    POWER_CAP: 0x04,
    "a hardware slowdown": 0x08,
    "heat": 0x20 | 0x40,
    "its power supply": 0x80,
}
_SM_CLOCK = 1
_DIE_SENSOR = 0


def gpu_state(gpu: Gpu, jetson: Jetson = THIS_JETSON) -> Gpu:
    """Return the GPU with fresh live readings. Those that cannot be read are None."""
    card = _card(gpu)
    live = replace(
        gpu,
        clock_hz=card.scaled("ClockInfo", 1e6, _SM_CLOCK),
        power_watts=card.scaled("PowerUsage", 1e-3),
        power_limit_watts=card.scaled("EnforcedPowerLimit", 1e-3),
        temperature_celsius=card.get_renamed("TemperatureV", "Temperature", _DIE_SENSOR),
        utilisation=utilisation(gpu, jetson),
        throttle_reasons=throttle_reasons(gpu),
    )
    if not gpu.integrated:
        return live
    return replace(
        live,
        clock_hz=jetson.clock_hz() or live.clock_hz,
        max_clock_hz=jetson.max_clock_hz() or live.max_clock_hz,
        temperature_celsius=jetson.temperature_celsius() or live.temperature_celsius,
        power_mode=jetson.power_mode(),
    )


def utilisation(gpu: Gpu, jetson: Jetson = THIS_JETSON) -> float | None:
    """Return the share of recent time, from 0 to 1, in which a kernel ran."""
    if rates := _card(gpu).get("UtilizationRates"):
        return float(rates.gpu / 100)
    return jetson.utilisation() if gpu.integrated else None


def throttle_reasons(gpu: Gpu) -> tuple[str, ...] | None:
    """Return what is throttling the GPU, or None if NVML cannot say."""
    bits = _card(gpu).get_renamed("CurrentClocksEventReasons", "CurrentClocksThrottleReasons")
    return None if bits is None else tuple(reason for reason, mask in _THROTTLE_BITS.items() if bits & mask)


def _card(gpu: Gpu) -> Card:
    """Look up the GPU's physical card in NVML."""
    return Card(gpu.uuid, integrated=gpu.integrated)
