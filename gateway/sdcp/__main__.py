from sdcp.cli.main import main

main()
