# GPT-2 goes on learning the next token, on your text: vtssl pretrain --config causal-lm --data.train corpus.txt
preset: mlm
data:
  pairs: next_token
text:
  name: openai-community/gpt2
