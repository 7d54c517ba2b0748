from ckptlaunch.cli import main

main(prog_name="ckptlaunch")
