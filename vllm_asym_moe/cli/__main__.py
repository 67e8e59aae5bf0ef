from vllm_asym_moe.cli import main

main()
