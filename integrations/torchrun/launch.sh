#!/bin/sh
exec torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port "${PORT:-29500}" train.py "$@"
