"""The bodies and reply formats of LMI, DJL's Large Model Inference container. They only translate."""
