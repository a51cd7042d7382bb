from eclad_rapids.cli import main

if __name__ == "__main__":
    main()
