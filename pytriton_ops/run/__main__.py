from pytriton_ops.run.launcher import main

if __name__ == "__main__":
    main()
