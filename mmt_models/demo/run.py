"""What `mmt demo` does and prints."""

import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch

import capsroute
from mmt_models import load, prepare, train
from mmt_models.analysis.page import sentences_of_split, write_page
from mmt_models.common.devices import find_device
from mmt_models.demo.scenes import COLOURS, SAVED_PICTURES, colour_accuracy, generate

TEXT_ONLY_STEPS = 400  # It has learnt all that it can well before this.
# The loss rests on a plateau until routing finds the objects, and how long depends on the seed.
# With these settings, the validation loss has left it after 300 updates.
DCCN_SETTINGS = {"gated_ones": 32, "seed": 3, "max_steps": 1_000}


def run_demo(out: Path | None, device_name: str | None) -> None:
    device = find_device(device_name)
    show_speed(device)
    with tempfile.TemporaryDirectory() as scratch:
        folder, page = out or Path(scratch), (out or Path()) / "mmt-demo.html"
        show_translation(folder, device)
        translator = load(folder / "dccn", device=device)
        sentences = sentences_of_split(translator, None, "test")
        write_page(page, translator, sentences, folder / "pictures", SAVED_PICTURES)
    print(f"\nOpen {page} to see where the model looked for each word.")


def show_speed(device: torch.device) -> None:
    B, T, N, D = 232, 16, 196, 256
    routing = capsroute.ContextRouting(D, D, device=device)
    torch.nn.init.xavier_uniform_(routing.gate_weight)
    context, capsules = (torch.randn(B, n, D, device=device, requires_grad=True) for n in (T, N))
    chosen = routing.chosen_backend()
    times: dict[Any, list[float]] = {chosen: [], "reference": []}
    for _ in range(6):
        for routing.backend, record in times.items():
            start = time.perf_counter()
            loss = routing(context, capsules).sum()
            torch.autograd.grad(loss, [context, capsules, *routing.parameters()])[0][0, 0, 0].item()
            record.append(time.perf_counter() - start)
    ours, plain = (median(times[name][1:]) * 1e3 for name in (chosen, "reference"))
    print(f"Routing on {device} uses the back end {chosen!r}.")
    print(f"Forward and backward, {B} sentences of {T} tokens over {N} capsules of width {D}:")
    print(f"  plain PyTorch, eager {plain:7.1f} ms")
    if chosen != "reference":
        print(f"  {chosen:20} {ours:7.1f} ms   {plain / ours:.1f}x as fast")
    print("`pytest benchmarks/` also measures against torch.compile.\n", flush=True)


def show_translation(folder: Path, device: torch.device) -> None:
    print("The sentences and pictures below are generated. Each picture holds 3 to 5 coloured")
    print("shapes. The English leaves the colours out, and the German names them.\n", flush=True)
    scenes = generate(folder)["test"]
    prepare(folder / "text", "en", "de", corpus := folder / "corpus")
    stores = [folder / "grid", folder / "regions"]
    short = {"max_steps": TEXT_ONLY_STEPS}
    train(corpus, "transformer", "demo", folder / "transformer", settings=short, device=device)
    train(corpus, "dccn", "demo", folder / "dccn", stores, DCCN_SETTINGS, device=device)

    sentences, pictures = [s.english for s in scenes], [f"test-{i}" for i in range(len(scenes))]
    outputs = {
        "transformer": load(folder / "transformer", device=device).translate(sentences),
        "dccn": load(folder / "dccn", device=device).translate(sentences, pictures),
    }
    for i, scene in enumerate(scenes[:3]):
        print(f"\n  {'picture':12} {', '.join(f'{c} {shape}' for c, shape, _ in scene.objects)}")
        print(f"  {'source':12} {scene.english}\n  {'reference':12} {scene.german}")
        for model, output in outputs.items():
            print(f"  {model:12} {output[i]}")
    print(f"\nColours right in {len(scenes)} unseen sentences (chance {1 / len(COLOURS):.0%}):")
    for model, output in outputs.items():
        print(f"  {model:12} {colour_accuracy(scenes, output):6.1%}")
