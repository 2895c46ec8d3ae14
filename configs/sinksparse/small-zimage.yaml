# The embedded model: 64×64 = 4,096 image tokens, and the caption.
model: small-zimage
prompts: small-zimage
test_prompts: small-zimage-test
generation:
  height: 256
  width: 256
  num_inference_steps: 8
  guidance_scale: 0.0
method:
  block_size: 64
