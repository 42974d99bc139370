"""Times OpenVINO GenAI, in an environment that need not have Foveal. peers.py gives the commands.

Usage: openvino_driver.py FOLDER STEPS THREADS [PROPERTY=VALUE...]

Its pipeline cannot pause. So `prefill` starts from nothing and goes straight on to decode STEPS
tokens, and each `decode` reports the next of those.
"""

import os
import sys
from itertools import islice, pairwise
from statistics import mean
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai


def pipeline_for(folder: str, threads: str, settings: list[str]) -> Any:
    properties: dict[str, Any] = dict(setting.split("=") for setting in settings)
    if properties.setdefault("ATTENTION_BACKEND", "PA") == "PA":
        scheduler = properties["scheduler_config"] = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False  # Rounds repeat their text.
        scheduler.max_num_batched_tokens = int(properties.pop("batch", sys.maxsize))
    return genai.LLMPipeline(folder, "CPU", INFERENCE_NUM_THREADS=int(threads), **properties)


def main() -> None:
    folder, steps, threads, *settings = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The library may print there too.
    pipeline = pipeline_for(folder, threads, settings)
    config = genai.GenerationConfig(max_new_tokens=int(steps) + 1, ignore_eos=True, do_sample=False)

    for line in sys.stdin:
        command, _, *given = line.split()
        if command == "prefill":
            result = pipeline.generate(openvino.Tensor(np.array([given], np.int64)), config)
            first, *rest = result.tokens[0]
            times = result.perf_metrics.raw_metrics.m_new_token_times  # In milliseconds.
            decoded = zip(rest, pairwise(times), strict=True)
            print(result.perf_metrics.get_ttft().mean / 1e3, first, file=answers)
        else:
            tokens, spans = zip(*islice(decoded, int(given[1])), strict=True)
            print(mean(end - start for start, end in spans[1:]) / 1e3, *tokens, file=answers)


if __name__ == "__main__":
    main()
