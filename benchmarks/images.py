"""SmolVLM beside transformers, in turns, on one machine.

    python benchmarks/images.py            # seconds to the first token: W8A8 against floats
    python benchmarks/images.py --tokens   # in float32, are the greedy tokens transformers'?

Each side starts from a PNG's bytes and has the same threads. No cache helps: each turn has a new
picture.
"""

import argparse
import io
import statistics
import sys
import time
from collections.abc import Callable

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from hexinfer import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZES = ((900, 220), (97, 400), (640, 300), (333, 333))
COLOURS = ("red", "blue", "green", "orange", "purple")
Answer = Callable[[bytes, int], list[int]]
"""The prompt's tokens and so many greedy ones."""


def drawing(size: tuple[int, int], number: int) -> bytes:
    image, file = Image.new("RGB", size, "white"), io.BytesIO()
    pen, (width, height) = ImageDraw.Draw(image), size
    box = (width // 5, height // 5, 4 * width // 5, 4 * height // 5)
    (pen.rectangle if number % 2 else pen.ellipse)(box, fill=COLOURS[number % len(COLOURS)])
    pen.text((2, 2), str(number), fill="black")
    image.save(file, "PNG")
    return file.getvalue()


def conversation(image: object) -> list[dict[str, object]]:
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "Describe this picture."}]
    return [{"role": "user", "content": parts}]


def ours(llm: LLM) -> Answer:
    def answer(file: bytes, tokens: int) -> list[int]:
        (output,) = llm.chat(conversation(file), SamplingParams(temperature=0, max_tokens=tokens))
        return [*output.prompt_token_ids, *output.outputs[0].token_ids]

    return answer


def theirs(dtype: str, device: str) -> Answer:
    processor = AutoProcessor.from_pretrained(MODEL)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype).to(device)

    def answer(file: bytes, tokens: int) -> list[int]:
        inputs = processor.apply_chat_template(
            conversation(Image.open(io.BytesIO(file))),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(device, model.dtype)
        return model.generate(**inputs, do_sample=False, max_new_tokens=tokens)[0].tolist()

    return answer


def compare_tokens(llm: LLM, peer: Answer, sizes: int) -> bool:
    same = True
    for number, size in enumerate(SIZES[:sizes]):
        mine, expected = (side(drawing(size, number), 32) for side in (ours(llm), peer))
        text = llm.get_tokenizer().decode(mine).rpartition("Assistant:")[2]
        print(
            f"{size}: {len(mine)} tokens, {'the same' if mine == expected else 'DIFFERENT'}:{text}"
        )
        same &= mine == expected
    return same


def compare_speed(sides: dict[str, Answer], size: tuple[int, int], turns: int) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for side in sides.values():
        side(drawing(SIZES[0], 0), 1)  # touches the weights and the buffers
    for turn in range(1, turns + 1):
        for name, side in sides.items():
            file, start = drawing(size, turn), time.perf_counter()
            tokens = len(side(file, 1)) - 1
            seconds[name].append(time.perf_counter() - start)
    print(f"The first token for a picture of {size[0]} x {size[1]}, which makes {tokens} tokens:")
    own = statistics.median(next(iter(seconds.values())))
    for name, times in seconds.items():
        median = statistics.median(times)
        print(f"  {name:22} {median:6.2f} s  {median / own:5.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="?", const=len(SIZES), metavar="PICTURES")
    parser.add_argument("--size", type=int, nargs=2, default=(640, 300))
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--peer-dtypes", nargs="+", default=["float32"])
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    device, exact = arguments.device, arguments.tokens
    options = {"dtype": "float32"} if exact else {"quantization": "w8a8"}
    with LLM(MODEL, device=device, max_model_len=2048, max_num_seqs=1, **options) as llm:
        torch.set_num_threads(llm.plan.threads)
        if exact:
            sys.exit(not compare_tokens(llm, theirs("float32", device), exact))
        peers = {f"transformers {each}": theirs(each, device) for each in arguments.peer_dtypes}
        compare_speed({"hexinfer w8a8": ours(llm), **peers}, tuple(arguments.size), arguments.turns)


if __name__ == "__main__":
    main()
