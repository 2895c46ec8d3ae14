# Its 83×83 = 6,889 image tokens are too few to gain, so with no --density they run dense. 2048² runs sparse.
model: Qwen/Qwen-Image
offload: model
vae_dtype: bfloat16
generation:
  height: 1328
  width: 1328
  num_inference_steps: 50
  guidance_scale: 4.0
  negative_prompt: " "  # With none, the pipeline uses no guidance.
