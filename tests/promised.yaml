etude: ConfigError DataError DivergedError EtudeError InputError Model ModelError OutOfMemoryError PausedEarly Plan
  ProcessError RunResult __version__ embed eval export generate load plan predict prepare recipes report search
  train SweepResult doctor sweep
etude.EtudeError: exit_status
etude.Model: embed generate network predict source stream tokenizer
etude.Model.embed(): 0:texts !texts text_column audio_column **
etude.Model.generate(): 0:prompt ** text_column
etude.Model.predict(): 0:rows !rows text_column choice_column audio_column language
etude.Model.stream(): 0:prompt **
etude.Plan: memory parameters steps time fits
etude.RunResult: folder report status reason step steps best_step metrics details verdict curve model
etude.RunResult.curve(): 0:key !key
etude.SweepResult: folder report status reason best settings metrics within_noise trials
etude.doctor(): quiet
etude.embed(): 0:model !model 1:file !file output text_column audio_column pooling quiet ** encoding quantize precision
  processes tensor
etude.eval(): 0:model !model 1:task !task 2:data !data output tensor quiet ** quantize precision processes
etude.export(): 0:model !model 1:destination !destination format dtype shape quiet public
etude.generate(): 0:model !model 1:prompt tensor quiet ** quantize precision output text_column
etude.load(): 0:model !model device quiet quantize precision
etude.plan(): 0:recipe quiet ** overwrite corpus_size
etude.predict(): 0:model !model 1:file !file output text_column choice_column audio_column quiet encoding quantize
  precision processes tensor language
etude.prepare(): 0:recipe quiet **
etude.recipes(): 0:name
etude.report(): '* output quiet'
etude.search(): 0:run !run task fine_tuning quiet **
etude.sweep(): 0:recipe !recipe over !over trials jobs prune overwrite quiet **
etude.train(): 0:recipe overwrite quiet **
etude.extend: Batch Callback Causal CausalBatch CausalLM ClassBatch Classify Config Continuous Derived Feed EvalResult
  Illustration Interrupted Layout Masked MaskedBatch MaskedLM Masker ModelInput Network Objective Output Passage
  Piece Run Setup Shuffled Splits Stream Tensors decoded labelled_pieces token_pieces Metric HeldOutScores
etude.extend.Batch(): 0:counts !counts 1:tokens !tokens
etude.extend.Batch: counts tokens
etude.extend.Callback: after_step after_validation after_finish state
etude.extend.Callback.after_step(): 0:run !run 1:metrics !metrics
etude.extend.Callback.after_validation(): 0:run !run 1:metrics !metrics
etude.extend.Callback.after_finish(): 0:run !run 1:metrics !metrics
etude.extend.Classify: judged
etude.extend.Classify.judged(): 0:scores !scores 1:batch !batch
etude.extend.Continuous(): 0:examples !examples 1:rows !rows
etude.extend.Derived(): 0:epoch_size !epoch_size 1:example !example 2:rows
etude.extend.EvalResult(): 0:metrics !metrics 1:details 2:predictions 3:pictures 4:spreads
etude.extend.Interrupted(): 0:main !main 1:other !other 2:share !share 3:rows !rows
etude.extend.Layout: of positions
etude.extend.Masker(): 0:tokenizer !tokenizer 1:probability !probability 2:unit !unit
etude.extend.Network: outputs traced
etude.extend.Network.outputs(): 0:inputs !inputs 1:trace
etude.extend.Network.traced(): 0:inputs !inputs 1:trace !trace
etude.extend.Objective: Options options tokenizer defaults recipe_defaults fitted other_files splits collate forward
  term_weights metrics details examine draws predicts independent_rows best_by declared_metrics networks frozen
  initial_carry passes illustrate before_phase before_epoch setup before_run fixed_data progress_metrics
etude.extend.Objective.splits(): ''
etude.extend.Objective.collate(): 0:examples !examples 1:streams !streams
etude.extend.Objective.forward(): 0:batch !batch 1:carried !carried
etude.extend.Objective.metrics(): 0:means !means 1:tallies !tallies
etude.extend.Objective.details(): 0:tallies !tallies
etude.extend.Objective.examine(): ''
etude.extend.Objective.networks(): ''
etude.extend.Objective.initial_carry(): ''
etude.extend.Objective.passes(): 0:batch !batch 1:stream !stream
etude.extend.Objective.illustrate(): 0:example !example 1:stream !stream
etude.extend.Objective.before_phase(): ''
etude.extend.Objective.before_epoch(): 0:epoch !epoch
etude.extend.Objective.before_run(): 0:precision !precision
etude.extend.Output(): 0:terms !terms 1:tallies 2:carried 3:answers 4:features
etude.extend.Output: terms tallies carried answers
etude.extend.Passage: window length
etude.extend.Passage.window(): 0:start_id !start_id
etude.extend.Piece(): 0:text !text 1:target
etude.extend.Run: step steps tokens config folder leads network weight_norms log warn save finish
etude.extend.Run.weight_norms(): ''
etude.extend.Run.log(): '**'
etude.extend.Run.warn(): 0:message !message
etude.extend.Run.save(): ''
etude.extend.Run.finish(): ''
etude.extend.Setup: main_network passages open_frozen architecture corpus unigram
etude.extend.Setup.main_network(): 0:kind !kind 1:task
etude.extend.Setup.passages(): 0:reserved 1:streamed
etude.extend.Shuffled(): 0:examples !examples 1:stream !stream
etude.extend.Splits(): 0:train !train 1:valid !valid 2:test !test 3:tokens_per_example !tokens_per_example 4:sources
etude.extend.decoded(): 0:tokenizer !tokenizer 1:tokens !tokens
etude.extend.labelled_pieces(): 0:tokenizer !tokenizer 1:tokens !tokens 2:labels !labels
etude.extend.token_pieces(): 0:tokenizer !tokenizer 1:tokens !tokens 2:scored !scored 3:targets !targets 4:causal
  !causal
etude.testing: LAYOUTS Matrix
etude.testing.Matrix: recipe settings layouts
etude plan --json: folder status branches_from data model parameters trained_parameters frozen_parameters step steps
  tokens tokens_left tokens_are_exact unit phases optimizer layout machine memory fits suggestion disk time example
  confidential dry_run_failure nf4_suggestion epochs sources hyperparameters command corpus_store_bytes
commands: train plan prepare eval generate predict embed export search report recipes sweep doctor
etude train: --overwrite
etude sweep: --over --trials --jobs --no-prune --overwrite
etude plan: --devices --memory --device --tflops --json --overwrite --machines --corpus-size
etude prepare: ''
etude eval: --limit --output --text-column --label-column --choice-column --audio-column --context --stride --wikitext
  --scoring --pattern --label-words --shots --shots-from --seed --fit-on --layer --per-frame --window --hidden --tensor
  --json --answers-from --encoding --rope-factor --rope-theta --quantize --precision --mask-probability --generator
  --processes --chat --max-new-tokens --language --beams --prefix --dimensions
etude generate: --prompt --input --interactive --chat --max-new-tokens --temperature --top-k --top-p --repetition-penalty
  --stop --samples --seed --tensor --json --encoding --quantize --precision --beams --text-column --output --system
  --pattern
etude predict: --output --text-column --choice-column --audio-column --encoding --quantize --precision --processes
  --tensor --language
etude embed: --output --pooling --layer --normalize --context --text-column --audio-column --encoding --quantize
  --precision --processes --tensor --prompt --dimensions
etude export: --format --dtype --shape --public
etude search: --speedup --milliseconds --method --task --candidates --generations --length --seed --json
etude report: --output
etude recipes: --schema
etude doctor: --json
recipes: bert choice classify cloze debias distill electra finetune glm gpt gpt2 instruct mockingjay supernet tag
  tera xl reward dpo grpo embedder qa seq2seq transcribe
tasks: perplexity masked lambada choice classify tag seat crows probe answers preference qa retrieval similarity
  transcripts
keys: out seed phases callbacks data.train data.valid data.test data.seq_len data.text_column data.audio_column
  data.label_column data.group_column data.documents data.packing data.isolate_documents data.long_recordings data.cache_features
  data.split_seed data.confidential data.cache tokenizer.pretrained tokenizer.kind tokenizer.lowercase tokenizer.vocab_size
  tokenizer.add_tokens model.pretrained model.family model.size model.layers model.keep_layers model.hidden model.heads
  model.kv_heads model.ffn model.experts model.experts_per_token model.expert_every model.expert_capacity model.balance_weight
  model.z_loss_weight model.embedding_size model.vocab_multiple model.max_positions model.memory model.dropout model.attention_dropout
  model.tie_embeddings model.init model.freeze model.lora.rank model.lora.alpha model.lora.dropout model.lora.targets
  model.audio.features model.audio.bands model.audio.deltas model.audio.normalise model.audio.stack model.audio.target
  objective.name train.steps train.epochs train.tokens train.patience train.batch_size train.micro_batch_size train.precision
  train.loss_scale train.max_skipped_steps train.device train.threads train.compile train.activation_checkpointing
  train.deterministic train.stop_at train.max_minutes train.branch_from train.rollback.ratio train.rollback.patience
  train.rollback.steps train.rollback.most optim.name optim.lr optim.adamw_lr_ratio optim.embedding_lr_ratio optim.warmup
  optim.schedule optim.decay optim.final_lr_ratio optim.power optim.weight_decay optim.betas optim.eps optim.bias_correction
  optim.adapt_vectors optim.momentum optim.orthogonalisation optim.clip log.every log.trackers log.project eval.every
  eval.max_batches eval.best_by eval.samples.prompts eval.samples.count eval.samples.max_new_tokens eval.samples.temperature
  eval.samples.top_k eval.samples.top_p eval.samples.repetition_penalty eval.samples.stop checkpoint.every checkpoint.minutes
  checkpoint.keep checkpoint.mirror parallel.processes parallel.shard parallel.offload parallel.tensor parallel.expert
  parallel.exchange parallel.timeout_minutes data.encoding data.segment_columns data.special_tokens model.train_tokens
  optim.head_lr_ratio model.rope_theta model.rope_factor model.quantize data.weights data.restart data.workers train.cooldown
  train.ramp.start train.ramp.tokens train.ramp.increment train.ramp.stages optim.restart optim.output_z_loss_weight
  optim.clip_each eval.tasks checkpoint.keep_every parallel.replicas parallel.context data.limit model.revision
  eval.direction eval.metrics eval.test
objective causal: ''
objective masked: objective.mask_probability objective.mask_unit objective.pairs
objective electra: objective.mask_probability objective.generator objective.generator_width objective.generator_depth
  objective.shared_embeddings objective.uniform_generator objective.temperature objective.disallow_correct objective.generator_weight
  objective.discriminator_weight objective.start_from_generator
objective glm: objective.short_weight objective.sentence_weight objective.long_weight objective.mask_probability
  objective.mean_span objective.piece_probability objective.sentence_share objective.least_long_share objective.suffix_probability
  objective.own_masks objective.tasks objective.task_ratio
objective tera: objective.time_share objective.span_width objective.span_spacing objective.band_width objective.noise_probability
  objective.noise objective.loss
objective mockingjay: objective.time_share objective.span_width objective.span_spacing objective.band_width objective.noise_probability
  objective.noise objective.loss
objective classify: objective.problem objective.labels objective.loss objective.gamma objective.class_weights objective.layer
  objective.numbered objective.one_logit objective.threshold objective.summary_rows
objective classify_audio: objective.problem objective.labels objective.loss objective.gamma objective.class_weights
  objective.layer objective.numbered objective.one_logit objective.threshold objective.summary_rows
objective choice: objective.choice_column objective.answers_from
objective tag: objective.labels objective.tag_names
objective qa: objective.max_answer_tokens
objective embedder: objective.loss objective.scale objective.matryoshka objective.pooling objective.query_prompt
  objective.document_prompt
objective seq2seq: objective.prefix objective.beams
objective transcribe: objective.mask_probability objective.language
objective transcribe_whisper: objective.language
objective cloze: objective.preset objective.pattern objective.label_words objective.choice_column objective.loss
  objective.length_penalty objective.prompts objective.prompt_encoder objective.prompt_init objective.infilling_ratio
  objective.answers_from
objective instruct: objective.chat objective.extra_column objective.pattern objective.system
objective reward: objective.chat objective.extra_column objective.center_weight objective.margin_column objective.pattern
  objective.system
objective dpo: objective.chat objective.extra_column objective.loss objective.beta objective.gamma objective.label_smoothing
  objective.sft_weight objective.pattern objective.system
objective grpo: objective.chat objective.extra_column objective.reward objective.group_size objective.max_new_tokens
  objective.temperature objective.beta objective.scale_rewards objective.reward_cut_answers objective.pattern objective.system
objective distill: objective.teacher objective.student objective.task_weight objective.kl_weight objective.temperature
  objective.hidden_weight objective.attention_weight objective.matched objective.stored_logits objective.mask_probability
  objective.mask_unit objective.pairs objective.problem objective.labels objective.loss objective.gamma objective.class_weights
  objective.numbered objective.one_logit objective.threshold objective.summary_rows
objective distill_causal: objective.teacher objective.student objective.task_weight objective.kl_weight objective.temperature
  objective.hidden_weight objective.attention_weight objective.matched objective.stored_logits
objective distill_masked: objective.mask_probability objective.mask_unit objective.pairs objective.teacher objective.student
  objective.task_weight objective.kl_weight objective.temperature objective.hidden_weight objective.attention_weight
  objective.matched objective.stored_logits
objective distill_classify: objective.problem objective.labels objective.loss objective.gamma objective.class_weights
  objective.teacher objective.student objective.task_weight objective.kl_weight objective.temperature objective.hidden_weight
  objective.attention_weight objective.matched objective.stored_logits objective.numbered objective.one_logit objective.threshold
  objective.summary_rows
objective supernet: objective.teacher objective.student objective.layers objective.hidden objective.ffn objective.heads
  objective.qkv objective.samples objective.mask_probability objective.hidden_weight objective.attention_weight
objective debias: objective.attributes objective.stereotypes objective.sentences objective.target objective.layers
  objective.square objective.stereotype_weight objective.attribute_weight objective.keep_logits objective.seat objective.crows
