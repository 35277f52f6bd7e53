"""Lists every source, in the order in which their C files are joined and their methods are called."""

from collections.abc import Sequence

from probes.assembly import Assembly
from tracer.capture.options import Options
from tracer.capture.sources.allocator import Allocator
from tracer.capture.sources.base import Source
from tracer.capture.sources.blocks import Blocks
from tracer.capture.sources.budget import Budget
from tracer.capture.sources.census import OpeningCensus
from tracer.capture.sources.cpu_samples import CpuSamples
from tracer.capture.sources.cuda import Cuda
from tracer.capture.sources.gauges import Gauges
from tracer.capture.sources.heap import Heap
from tracer.capture.sources.model_names import ModelNames
from tracer.capture.sources.ops import Ops
from tracer.capture.sources.stacks import SampleStages, StackProbes
from tracer.capture.sources.tensors.objects import Tensors
from tracer.capture.sources.time.circumstances import Circumstances
from tracer.capture.sources.time.steps import BackwardPasses
from tracer.capture.sources.time.wall import Wall

SOURCES: list[type[Source]] = [
    *(StackProbes, ModelNames, Blocks, Allocator, Budget, OpeningCensus, Gauges),
    *(Ops, Tensors, Cuda, SampleStages, CpuSamples, Heap),
    *(Wall, BackwardPasses, Circumstances),
]


def wanted_sources(options: Options) -> list[type[Source]]:
    wanted = {each for source in SOURCES if source.is_wanted(options) for each in (source, *source.requires)}
    return [source for source in SOURCES if source in wanted]


def assembly_of(wanted: Sequence[type[Source]]) -> Assembly:
    return Assembly([source.bpf for source in SOURCES], [source.bpf for source in wanted])
