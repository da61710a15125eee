"""`mlx_report.lora`: `mlx_lm.lora` with reporting, and with the weights protected."""
