# The search space of neural_process.py. Trials are ranked by val/mae, and never score the test split.
#
#   steadyloop sweep neural_process.py:trial --space neural_process.yaml data=load.csv --folder runs/search --trials 16
#   python neural_process.py --config runs/search/best.yaml --folder runs/best
lr: {log_range: [1.0e-3, 2.0e-2]}
weight_decay: {log_range: [1.0e-2, 1.0]}
width: {powers_of_two: [16, 64]}
points: {powers_of_two: [32, 128]}
components: {range: [1, 5]}
