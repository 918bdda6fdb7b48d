from keepline.cli.main import main

# A side process loads this module too, and must not run a command.
if __name__ == "__main__":
    main()
