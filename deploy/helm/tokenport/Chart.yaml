apiVersion: v2
name: tokenport
description: An OpenAI-compatible gateway with exact token ids and logprobs, whichever engine answers
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
