from keepline.cli.main import main

main()
