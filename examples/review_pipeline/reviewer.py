"""Reviews the attached file, and prints each finding as it is made. It stands in for a model."""

import os
import subprocess
import time
from pathlib import Path

[path] = Path(os.environ["CONDUIT_ATTACHMENTS"]).iterdir()
print(f"reviewing {path.name}", flush=True)
time.sleep(float(os.environ.get("REVIEW_SECONDS", "0.2")))

for number, line in enumerate(path.read_text(errors="replace").splitlines(), 1):
    if "TODO" in line:
        print(f"line {number}: unfinished work", flush=True)
    if "password" in line.lower():
        question = f"Is the password on line {number} of {path.name} real?"
        command = ["conduit", "request-input", question, "--choice", "yes", "--choice", "no"]
        if subprocess.check_output(command, text=True).strip() == "yes":
            print(f"line {number}: remove the password", flush=True)
print("done")
