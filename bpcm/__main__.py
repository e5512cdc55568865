from bpcm.cli import main

main()
