"""Undoes what a forward pass changes. Snippets hold a copy of this code."""

import torch


class Snapshot:
    """A module's buffers, such as batch norm's statistics, and the state of torch's random generators."""

    def __init__(self, module: torch.nn.Module) -> None:
        """Copy the buffers, and read the generators of the host and of the module's device."""
        self._buffers = [
            (part._buffers, name, buffer, buffer.detach().clone())
            for part in module.modules()
            for name, buffer in part._buffers.items()
            if buffer is not None and buffer.layout == torch.strided
        ]
        self._device = next(module.parameters()).device
        self._generators = self._read_generators()

    def _read_generators(self) -> list[torch.Tensor]:
        """Return the state of the host's generator, and then the device's if that is another."""
        states = [torch.get_rng_state()]
        if self._device.type != "cpu":
            states.append(getattr(torch, self._device.type).get_rng_state(self._device))
        return states

    def has_drawn(self) -> bool:
        """Return whether torch has generated any random numbers since this snapshot was taken."""
        return not all(map(torch.equal, self._generators, self._read_generators()))

    def restore(self) -> None:
        """Restore the module's buffers and torch's random state to what they were at this snapshot."""
        for table, name, buffer, values in self._buffers:
            table[name] = buffer
            if not torch.equal(buffer, values):  # A constant may be a view that cannot be written.
                buffer.detach().copy_(values)
        torch.set_rng_state(self._generators[0])
        for state in self._generators[1:]:
            getattr(torch, self._device.type).set_rng_state(state, self._device)
