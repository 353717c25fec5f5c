"""Runs Python's AdamW on the parameters and gradients of a JSON file, and writes the results to another."""

import json
import sys
from pathlib import Path

import torch


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    results = {}
    for kind in ("fused", "plain"):
        parameters = [torch.tensor(values, requires_grad=True) for values in job["parameters"]]
        groups = [{**group, "params": [parameters[i] for i in group["params"]]} for group in job["groups"]]
        optimizer = torch.optim.AdamW(groups, fused=kind == "fused")
        for gradients in job["steps"]:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = None if gradient is None else torch.tensor(gradient)
            optimizer.step()
            for group in optimizer.param_groups:
                group["lr"] *= job["lr_factor"]
        results[kind] = [parameter.tolist() for parameter in parameters]
    Path(sys.argv[2]).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
