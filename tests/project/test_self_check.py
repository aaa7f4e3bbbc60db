"""python -m jaxnorm"""

import subprocess
import sys

import jax

import jaxnorm.__main__
from jaxnorm._plain import passes


def test_reports_and_passes():
    run = subprocess.run([sys.executable, "-m", "jaxnorm"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    for fact in (f"jax: {jax.__version__}", "cpu kernels: ok", "instruction set: ", "cuda kernels"):
        assert fact in run.stdout


def test_fails_on_a_mismatch(monkeypatch, capsys):
    gain = passes.gain
    monkeypatch.setattr(passes, "gain", lambda *args: 1.001 * gain(*args))
    monkeypatch.setattr(jaxnorm.__main__, "_TOLERANCES", {"float32": 2e-5})
    jax.clear_caches()
    assert jaxnorm.__main__.main() == 1
    assert "cpu kernels: MISMATCH" in capsys.readouterr().out
