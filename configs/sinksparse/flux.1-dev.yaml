# Its 64×64 = 4,096 image tokens are too few to gain, so with no --density they run dense. 2048² runs sparse.
model: black-forest-labs/FLUX.1-dev
offload: model
vae_dtype: bfloat16
generation:
  height: 1024
  width: 1024
  num_inference_steps: 50
  guidance_scale: 3.5
