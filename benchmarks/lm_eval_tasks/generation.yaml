task: facts_generation
dataset_path: json
dataset_kwargs:
  data_files: {test: benchmarks/lm_eval_tasks/facts.jsonl}
test_split: test
doc_to_text: prompt
output_type: generate_until
doc_to_target: " {{answer}}"
generation_kwargs: {until: [".", ",", "\n"], do_sample: false, max_gen_toks: 16}
metric_list: [{metric: exact_match}]
