"""What every other package uses: errors, safe reading and writing of files, secrets and patching."""
