"""Draw the figure of the worked example in docs/memory.md, from the real estimate.

    python benchmarks/memory_example.py

It is written as plain SVG, which is the same on every machine, so that a test can tell when it is out of date.
"""

from pathlib import Path

from accuracy import without_local_measurements

from ckptlaunch import Job, make_plan
from ckptlaunch.common.units import GIB
from ckptlaunch.estimate import margin

FIGURE = Path(__file__).parents[1] / "docs" / "memory-example.svg"
JOB = Job(
    model="meta-llama/Llama-3.1-8B",
    mode="full",
    seq_len=8192,
    gpus=8,
    gpu_type="a100-40gb",
    strategy="fsdp",
    micro_batch=1,
    grad_accum=1,
    activation_checkpointing="full",
    offload=[],
)
COLOURS = {
    "weights": "#1f5fa8",
    "optimizer": "#6fa3d8",
    "buffers": "#7d5ba6",
    "activations": "#3f9b6d",
    "logits": "#e08a2e",
    "workspace": "#000000",
    "margin": "#8c8c8c",
    "free": "#f0f0f0",
    "headroom": "#e3b5b5",
}
# In pixels.
WIDTH, LEFT, CARD = 760, 90, 650
BAR, ROW, LEGEND_COLUMN = 16, 22, 130
_LEGEND_COLUMNS = 5


def parts_of_the_card(memory):
    """All of one card's bytes at the peak, from left to right."""
    usable = margin.less_headroom(memory.capacity_bytes, memory.headroom)
    return memory.parts | {
        "margin": memory.required_bytes - memory.peak_allocated_bytes,
        "free": usable - memory.required_bytes,
        "headroom": memory.capacity_bytes - usable,
    }


def box(x, y, width, height, colour):
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def label(x, y, text, style=""):
    return f'<text x="{x:.1f}" y="{y}"{style}>{text}</text>'


def heading(y, text):
    return label(10, y, text, ' font-weight="bold"')


def figure(memory):
    pixels_per_byte = CARD / memory.capacity_bytes
    shapes = [heading(22, "The fullest moment of each phase on one GPU, in GiB")]
    y = 34
    for phase, size in memory.phases.items():
        width = size * pixels_per_byte
        colour = "#44505c" if phase == memory.peak_phase else "#b9c2cb"
        shapes += [label(10, y + 13, phase), box(LEFT, y, width, BAR, colour)]
        shapes.append(label(LEFT + width + 6, y + 13, f"{size / GIB:.2f}"))
        y += ROW

    card = f"{memory.capacity_bytes / GIB:.2f} GiB"
    shapes.append(
        heading(y + 24, f"The whole card of {card} during the {memory.peak_phase}, to the same scale")
    )
    y += 36
    x = LEFT
    for index, (name, size) in enumerate(parts_of_the_card(memory).items()):
        shapes.append(box(x, y, size * pixels_per_byte, 2 * BAR, COLOURS[name]))
        x += size * pixels_per_byte
        row, column = divmod(index, _LEGEND_COLUMNS)
        key_x, key_y = LEFT + column * LEGEND_COLUMN, y + (2 + row) * ROW
        shapes += [
            box(key_x, key_y, 12, 12, COLOURS[name]),
            label(key_x + 17, key_y + 11, f"{name} {size / GIB:.2f}"),
        ]

    height = y + 4 * ROW + 4
    size = f'width="{WIDTH}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, box(0, 0, WIDTH, height, "white"), *shapes, "</svg>\n"])


if __name__ == "__main__":
    with without_local_measurements():
        FIGURE.write_text(figure(make_plan(JOB).memory))
