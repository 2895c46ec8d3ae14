# 21×45×80 = 75,600 tokens. Each of the two experts has 28 GB of weights.
model: Wan-AI/Wan2.2-T2V-A14B-Diffusers
offload: model
generation:
  height: 720
  width: 1280
  num_frames: 81
  num_inference_steps: 40
  guidance_scale: 4.0
  guidance_scale_2: 3.0
  # The one that Wan is published with, as the example of diffusers' WanPipeline has it.
  negative_prompt: >-
    Bright tones, overexposed, static, blurred details, subtitles, style, works, paintings, images, static, overall
    gray, worst quality, low quality, JPEG compression residue, ugly, incomplete, extra fingers, poorly drawn hands,
    poorly drawn faces, deformed, disfigured, misshapen limbs, fused fingers, still picture, messy background, three
    legs, many people in the background, walking backwards
