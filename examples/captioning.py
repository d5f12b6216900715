"""A frozen distilgpt2 learns to caption photographs, which its adapters read through DINOv2.

python -m examples.captioning PHOTOS.zip CAPTIONS.tsv
"""

import argparse
import gzip
import random
import zipfile
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import normalize, to_tensor
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import capsroute

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("photos", help="a zip file")
parser.add_argument("captions", type=Path, help="lines of name<TAB>caption, perhaps gzipped")
parser.add_argument("--pictures", type=int, default=2_000, help="a tenth of them are held out")
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()
random.seed(0)
torch.manual_seed(0)

archive, captions = zipfile.ZipFile(args.photos), dict[str, list[str]]()
files = {Path(file).stem: file for file in archive.namelist()}
open_file = gzip.open if args.captions.suffix == ".gz" else open
with open_file(args.captions, "rt", encoding="utf-8-sig") as lines:
    for name, _, caption in (line.strip().partition("\t") for line in lines):
        if caption and Path(name).stem in files:
            captions.setdefault(files[Path(name).stem], []).append(caption)
names = random.sample(sorted(captions), min(args.pictures, len(captions)))
if len(names) < 20:
    parser.error(f"20 photographs with a line name<TAB>caption are needed, got {len(names)}")
held_out, training = names[: len(names) // 10], names[len(names) // 10 :]

eyes = AutoModel.from_pretrained("facebook/dinov2-small").requires_grad_(False)
grids: dict[str, Tensor] = {}
for start in range(0, len(names), 16):
    some = names[start : start + 16]
    photos = [Image.open(archive.open(name)).convert("RGB").resize((112, 112)) for name in some]
    pixels = torch.stack([to_tensor(photo) for photo in photos])
    pixels = normalize(pixels, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    grids |= dict(zip(some, eyes(pixels).last_hidden_state, strict=True))  # [65, 384] each

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
END = tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").requires_grad_(False)
adapters = capsroute.add_adapters(model.transformer.h, 768, 384, route_dim=192)


def losses(texts: list[str], pictures: list[str]) -> Tensor:
    """Of each token of these captions, when the adapters read those pictures."""
    batch = tokenizer([f"{END}{text}{END}" for text in texts], padding=True, return_tensors="pt")
    with adapters.reading(torch.stack([grids[name] for name in pictures])):
        states = model.transformer(batch.input_ids[:, :-1], use_cache=False).last_hidden_state
    is_token = batch.attention_mask[:, 1:] == 1
    logits, wanted = model.lm_head(states[is_token]), batch.input_ids[:, 1:][is_token]
    return torch.nn.functional.cross_entropy(logits, wanted, reduction="none")


# A batch has captions of like length, which saves the padding's time.
pairs = [(text, name) for name in training for text in captions[name]]
pairs.sort(key=lambda pair: len(pair[0].split()))
optimizer = torch.optim.Adam(adapters.parameters())
for step in range(args.steps):
    optimizer.param_groups[0]["lr"] = 2e-3 * min((step + 1) / 20, 1 - step / args.steps)
    start = random.randrange(max(1, len(pairs) - 16))
    texts, pictures = map(list, zip(*pairs[start : start + 16], strict=True))
    loss = losses(texts, pictures).mean()
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(adapters.parameters(), 1.0)
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.2f}", flush=True)

texts = [captions[name][0] for name in held_out]
for kind, shown in ("the right", held_out), ("a wrong", held_out[1:] + held_out[:1]):
    with torch.no_grad():
        each = [losses(texts[i : i + 20], shown[i : i + 20]) for i in range(0, len(texts), 20)]
    print(f"held-out loss with {kind} picture: {torch.cat(each).mean():.2f}")

prompts = tokenizer([END] * len(held_out[:3]), return_tensors="pt")
with adapters.reading(torch.stack([grids[name] for name in held_out[:3]])):
    tokens = model.generate(**prompts, num_beams=3, max_new_tokens=24)
for name, text in zip(held_out, tokenizer.batch_decode(tokens), strict=False):
    print(f"{name}: {text.replace(END, '')}\n  by a person: {captions[name][0]}")
