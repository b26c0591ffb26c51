"""Builds the libFuzzer targets, gives each some valid inputs to start from, and runs them."""

import argparse
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build" / "fuzz"


def part(content: bytes) -> bytes:
    """One file of several, as take_part in targets.cpp reads it."""
    return bytes([len(content)]) + content


def encoded(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def configs() -> list[bytes]:
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4, "pad_token_id": -1}
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}
    rope |= {"original_max_position_embeddings": 64, "rope_theta": 1e4}
    window = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    layers = {"layer_types": ["full_attention", "sliding_attention"]}
    return [
        encoded({"model_type": "llama", **sizes, "rope_scaling": rope, "rms_norm_eps": 1e-5}),
        encoded({"model_type": "mistral", **sizes, "rope_parameters": rope, "hidden_act": "silu"}),
        encoded({"model_type": "qwen2", **sizes, **window, "tie_word_embeddings": True}),
        encoded({"model_type": "qwen3", **sizes, **window, **layers, "rope_theta": 5}),
    ]


def seeds() -> dict[str, list[bytes]]:
    ids = struct.pack("<6H", 1, 500, 2, 600, 3, 700)
    array = b"{'descr': '<u2', 'fortran_order': False, 'shape': (2, 3), }\n"
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q2q", 1, 8, 2, 2, 2, 4, 0, 4, 0, 2)
    tensors = encoded(
        {
            "__metadata__": {"format": "pt"},
            "a": {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]},
            "b": {"dtype": "BF16", "shape": [2], "data_offsets": [8, 12]},
        }
    )
    return {
        "tokens": [
            b"\0" + struct.pack("<3I", 20240520, 1, 6).ljust(1024, b"\0") + ids,
            b"\2" + struct.pack("<3I", 20240801, 7, 3).ljust(1024, b"\0") + ids,
            b"\1" + ids,
            b"\0\xef\xbb\xbfone\r\ntwo\r",
        ],
        "npy": [
            struct.pack("<HH", 1, len(array)) + array + ids,
            struct.pack("<HI", 2, len(array)) + array + ids,
        ],
        "megatron": [part(ids) + index],
        "datatrove": [part(b"gpt2|2\n6\n") + part(struct.pack("<2Q", 2, 6)) + ids],
        "safetensors": [
            part(ids) + tensors,
            b"\0" + struct.pack("<Q", len(tensors)) + tensors + ids,
        ],
        "safetensors_index": [encoded({"weight_map": {"a": "./b/c.safetensors", "d": "e"}})],
        "config": configs(),
        "manifest": [path.read_bytes() for path in HERE.parent.glob("python/**/manifest.json")],
    }


def main() -> None:
    inputs = seeds()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(inputs)}; all by default")
    parser.add_argument("--seconds", type=int, default=20, help="for each target")
    parser.add_argument("--compiler", default="clang++-22")
    parser.add_argument("--jobs", default=str(os.cpu_count()), help="for the build")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(inputs):
        parser.error(f"there is no target {', '.join(sorted(unknown))}")

    compiler = f"-DCMAKE_CXX_COMPILER={options.compiler}"
    subprocess.run(["cmake", "-G", "Ninja", "-S", HERE, "-B", BUILD, compiler], check=True)
    subprocess.run(["cmake", "--build", BUILD, "-j", options.jobs], check=True)
    for target in options.targets or inputs:
        corpus = BUILD / "corpus" / target
        corpus.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(inputs[target]):
            (corpus / f"seed-{number}").write_bytes(seed)
        limits = [f"-max_total_time={options.seconds}", "-timeout=5", "-malloc_limit_mb=256"]
        command = [str(BUILD / target), *limits, f"-artifact_prefix={BUILD}/{target}-", str(corpus)]
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
        if done.returncode != 0:
            sys.exit(done.stderr[-8000:])
        print(f"{target}: {done.stderr.splitlines()[-1]}", flush=True)


if __name__ == "__main__":
    main()
