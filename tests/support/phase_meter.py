"""Count a real rank's live tensors in each phase of TRL's trainers. A script calls `start` before it loads a model."""

import contextlib
import json
import os
from collections import Counter
from pathlib import Path

from ckptlaunch.common import patching
from ckptlaunch.libraries.versions import installed_has
from ckptlaunch.runtime.generating import follow_phases
from ckptlaunch.weightless.meter import Meter

# On a GPU these are Triton's kernels and single products, which allocate nothing.
_CPU_FALLBACKS = {
    "chunked_logprob": ("_forward_tile", "_backward_tile", "_addmm_fp32"),
    "chunked_divergence": (
        "_stats_tile",
        "_ratio_tile",
        "_jsd_tile",
        "_backward_tile",
        "_addmm_fp32",
        "_project",
    ),
}
_for_the_whole_process = contextlib.ExitStack()


class _Phases:
    def __init__(self):
        self.meter = Meter(
            label=lambda operation, tensor: f"{operation} {tuple(tensor.shape)} {tensor.dtype}"
        )
        self.phase = "training"
        self.peaks = {}
        self.held = {}

    def close(self):
        if self.meter.peak > self.peaks.get(self.phase, 0):
            self.peaks[self.phase] = self.meter.peak
            sizes = Counter()
            for allocation in self.meter.at_peak:
                sizes[allocation.label] += allocation.size
            self.held[self.phase] = sizes.most_common(14)
        self.meter.reset_peak()

    @contextlib.contextmanager
    def during(self, phase):
        self.close()
        before, self.phase = self.phase, phase
        yield
        self.close()
        self.phase = before

    def end_step(self, original, trainer, *args, **kwargs):
        """The first step has no optimizer state yet, so the file holds the peaks since that one."""
        self.close()
        found = {"peaks": self.peaks, "held": self.held}
        Path(f"phases-{os.environ.get('RANK', '0')}.json").write_text(json.dumps(found))
        if trainer.state.global_step == 1:
            self.peaks, self.held = {}, {}
        return original(trainer, *args, **kwargs)

    def loaded(self, original, *args, **kwargs):
        """The weights are read in other threads, which the meter does not follow."""
        model = original(*args, **kwargs)
        self.meter.track([*model.parameters(), *model.buffers()])
        return model

    def uncounted(self, original, *args, **kwargs):
        with self.meter.paused():
            return original(*args, **kwargs)


def start():
    phases = _Phases()
    follow_phases(phases.during)
    patching.around("transformers:Trainer._maybe_log_save_evaluate")(phases.end_step)
    patching.around("transformers:PreTrainedModel.from_pretrained")(phases.loaded)
    for module, names in _CPU_FALLBACKS.items() if installed_has("trl_fused_head_on_cpu") else ():
        patching.around(*(f"trl.kernels.{module}:{name}" for name in names))(phases.uncounted)
    _for_the_whole_process.enter_context(phases.meter.running())
