"""The releases of the libraries that ckptlaunch is tested with."""

TESTED = {
    "torch": "2.13.0",
    "transformers": "5.27.1",
    "accelerate": "1.16.0",
    "peft": "0.22.0",
    "trl": "1.20.0",
    "deepspeed": "0.20.3",
    "bitsandbytes": "0.50.2",
}
