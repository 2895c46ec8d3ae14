# The embedded model: 9×20×28 = 5,040 tokens.
model: small-wan
prompts: small-wan
test_prompts: small-wan-test
generation:
  height: 160
  width: 224
  num_frames: 33
  num_inference_steps: 20
  guidance_scale: 1.0
method:
  block_size: 64
