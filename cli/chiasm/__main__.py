from chiasm.main import main

main()
