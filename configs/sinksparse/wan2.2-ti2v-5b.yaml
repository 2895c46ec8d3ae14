# 31×22×40 = 27,280 tokens.
model: Wan-AI/Wan2.2-TI2V-5B-Diffusers
offload: model
vae_tiling: true
fps: 24
generation:
  height: 704
  width: 1280
  num_frames: 121
  num_inference_steps: 50
  guidance_scale: 5.0
  # The one that Wan is published with, as the example of diffusers' WanPipeline has it.
  negative_prompt: >-
    Bright tones, overexposed, static, blurred details, subtitles, style, works, paintings, images, static, overall
    gray, worst quality, low quality, JPEG compression residue, ugly, incomplete, extra fingers, poorly drawn hands,
    poorly drawn faces, deformed, disfigured, misshapen limbs, fused fingers, still picture, messy background, three
    legs, many people in the background, walking backwards
