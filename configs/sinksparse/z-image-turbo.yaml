# 128×128 = 16,384 image tokens, and the caption.
model: Tongyi-MAI/Z-Image-Turbo
prompts: scenes
vae_dtype: bfloat16
generation:
  height: 2048
  width: 2048
  num_inference_steps: 8
  guidance_scale: 0.0
