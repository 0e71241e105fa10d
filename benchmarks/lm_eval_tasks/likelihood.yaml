task: facts_likelihood
dataset_path: json
dataset_kwargs:
  data_files: {test: benchmarks/lm_eval_tasks/facts.jsonl}
test_split: test
doc_to_text: prompt
output_type: loglikelihood
doc_to_target: " {{answer}}"
metric_list: [{metric: acc}, {metric: perplexity}]
