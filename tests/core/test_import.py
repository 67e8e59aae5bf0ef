import subprocess
import sys

SCRIPT = """
import sys
from vllm_asym_moe import QuantizedWeight, fused_moe, pack_experts
print(*sorted({"triton", "vllm", "compressed_tensors"} & sys.modules.keys()))
"""


def test_the_public_names_load_neither_vllm_nor_triton():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (result.returncode, result.stdout.strip()) == (0, "")
