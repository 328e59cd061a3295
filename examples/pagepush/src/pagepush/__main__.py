from pagepush.cli import main

main()
