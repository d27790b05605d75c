"""What each config key means. docs/reference.md is generated from this, and `defaults.py`.

Each section maps keys, separated by spaces, to the description that they share.
"""

DESCRIPTIONS = {
    "The run": {
        "method": "The [method](methods.md). `learn` also accepts `auto`.",
        "learner": "A method of your own, which replaces `method`. Set it in a config file.",
        "head other_heads": (
            "The [head](methods.md#heads) that predicts, and more heads to score. A config file "
            "may give a subclass of `clvit.heads.Head`."
        ),
        "display_name": "The run's name in tables and figures.",
        "file_sha256": "The digest of a config file that holds code. Loading sets it.",
        "logger": "A function from the config's values to a function that takes the metrics.",
        "recipe": "The shipped config that this one builds on. Loading sets it.",
        "seed": "Seeds the class order, the weights, the batches and the augmentation.",
        "precision": "`float32`, `bfloat16` or `auto`. Parameters are always float32.",
        "batch_size micro_batches": (
            "The batch over all devices, and how many pieces it is split into."
        ),
        "remat": "Recomputes activations in the backward pass, to save memory.",
        "fused_attention": "Uses cuDNN's attention if a trial shows that it agrees and is faster.",
        "checkpoint_seconds": "The time between saves.",
        "measure.drift measure.pictures measure.flops": (
            "Record attention drift, attention maps and training FLOPs."
        ),
        "measure.profile_steps": "Traces this many steps of each phase into `WORKDIR/profile`.",
        "measure.refit": "Also scores a head that is refitted on all training images so far.",
    },
    "Data": {
        "data.source": "A data set's name or a path.",
        "data.train_list data.test_list": "Lists of files that define the split.",
        "data.layout data.images data.path_column data.label_column data.encoding": (
            "The same as the flags with these names."
        ),
        "data.increment data.domain_order": (
            "Whether tasks add `classes` or `domains`, and the domains' order."
        ),
        "data.num_tasks data.first_task_size": (
            "The number of tasks and, unless 0, of classes in the first."
        ),
        "data.task_sizes": "Every task's number of classes, in place of those two.",
        "data.class_order": "The classes to learn, in order. Empty takes all.",
        "data.order": "`shuffled`, or `dytox` for DyTox's three orders of CIFAR-100.",
        "data.largest_classes": "Keeps only this many of the largest classes. 0 keeps all.",
        "data.train_per_class data.test_per_class data.shots": (
            "Limit the images per class, unless 0. `shots` spares the first task."
        ),
        "data.split data.validation_fraction": (
            "Scores on `test`, or on `validation`: this fraction of the training images."
        ),
        "data.cache_mb data.token_cache_mb": (
            "Memory for decoded images, and for a frozen encoder's tokens."
        ),
        "data.feature_cache_mb": "Disk space for a frozen backbone's embeddings.",
        "data.cache_joined": "Lets both kinds of `model.embedding` share that cache.",
        "data.device_memory_fraction": "How much device memory a task's images may take.",
        "data.workers": "The number of loader processes. 0 uses threads, and -1 chooses by timing.",
    },
    "Images": {
        "pixels.range": "As `--pixel-range`. `dtype` takes the full range of the file's type.",
        "pixels.colour_profiles": "Converts ICC profiles to sRGB.",
        "pixels.background": "What shows through transparency: `white`, `black` or `contrast`.",
        "pixels.auto_crop": "Lets `learn` choose the next two keys.",
        "augment.eval_crop augment.eval_stretch": (
            "The central fraction that evaluation sees, and whether the image is first stretched "
            "square."
        ),
        "augment.crop augment.padding augment.least_area": (
            "Training crops are `padded` by this many pixels, or `resized` from at least this area."
        ),
        "augment.flip augment.brightness": "Random mirroring, and the range of brightness jitter.",
        "augment.policy augment.magnitude": (
            "`randaugment` at this strength, `autoaugment_cifar`, `autoaugment_imagenet` or `none`."
        ),
        "augment.on_device": "Keeps and augments the training images on the devices.",
    },
    "Model": {
        "model.weights": (
            "A [pretrained backbone](your-images.md#choose-a-backbone). `A+B` is an ensemble. "
            "Empty trains a ConViT from scratch."
        ),
        "model.candidates": "Backbones among which `learn` chooses, the cheapest first.",
        "model.image_size": "The input's side, a multiple of the patch size.",
        "model.embedding": (
            "`class` is the class token, and `joined` appends the mean patch token. `auto` joins "
            "for DINOv2 and DINOv3."
        ),
        "model.mean model.std": "The pixel normalisation. Empty takes the checkpoint's.",
        "model.patch_size model.width model.heads model.depth model.mlp_ratio model.drop_path": (
            "The ConViT's architecture."
        ),
        "model.stem": "The ConViT's patch embedding: `linear` or `convolutional`.",
    },
    "Training": {
        "train.epochs train.warmup_epochs": "Epochs per task, and how many warm up.",
        "train.parameters": "Trains `all` of the backbone, or only `qkv`.",
        "train.optimizer train.weight_decay": "`adamw`, `adam` or `sgd`, and its weight decay.",
        "train.clip_norm": "Unless 0, clips the gradient to this global norm.",
        "train.learning_rate train.head_rate_factor": (
            "The peak learning rate, and its multiplier for the head."
        ),
        "train.schedule": "`constant`, `cosine`, `step`, `late_step`, `coda` or `dytox`.",
        "train.head_start": "Initialises new classes' weights: `random`, `zero` or `discriminant`.",
        "train.temperature train.label_smoothing": "The loss's logit divisor and label smoothing.",
        "train.repeats": "Augmented copies of each sampled image.",
        "train.freeze_after": "Unless 0, trains only this many tasks.",
        "train.lone_class": (
            "Trains a one-class task against the earlier classes. Otherwise it trains nothing."
        ),
        "train.on_trial": "Makes `auto` discard training that shows no gain.",
        "average.floor average.by_images": (
            "Task t moves the weight average by max(floor, 1/t), or by its fraction of all images "
            "in place of 1/t."
        ),
        "memory.size memory.per_class": "Stored images in total or, unless 0, per class.",
        "memory.shards": "Splits the memory. An epoch replays one shard.",
        "balance.epochs balance.learning_rate balance.schedule": (
            "Class-balanced fine-tuning on the memory. 0 epochs skips it."
        ),
        "balance.order": "`shuffled`, or `by_class` as in DyTox's code.",
        "frozen.views balance.views hc2d.views": (
            "Unless 0, fixes this many augmented views of each image, so that they can be cached."
        ),
    },
    "Heads": {
        "heads.shrinkage heads.fit_shrinkage": (
            "The least covariance shrinkage, and whether `discriminant` raises it by leave-one-out "
            "likelihood."
        ),
        "heads.carry heads.carry_ridge": (
            "Compensates class statistics for backbone drift, with this ridge penalty."
        ),
        "heads.keep_features": "Keeps each image's embedding, and in `learn` its path.",
        "heads.embed_again": "Lets a run embed the earlier tasks' images again after training.",
        "heads.refine_epochs heads.refine_group": (
            "The `refined` head's epochs and, unless 0, the most classes it trains together."
        ),
        "heads.align_epochs heads.align_norm": (
            "The `aligned` head's epochs and logit normalisation."
        ),
        "wide.units ranpac.units anacp.units": "The number of random features.",
        "ranpac.ridge anacp.ridge": "The ridge penalty. At 0, RanPAC chooses it.",
        "fecam.shrinkage fecam.off_diagonal": "FeCAM's two shrinkage weights.",
    },
    "HC2D and DyTox": {
        "hc2d.placement": (
            "[Where the phases run](methods.md#hc2d): `during`, `after`, `only` or `whole`."
        ),
        "hc2d.base_loss": (
            "The phases keep the base method's `whole` loss, or only `classification`."
        ),
        "hc2d.lambda_ind hc2d.lambda_pos hc2d.lambda_neg": (
            "The weights of the three attention losses."
        ),
        "hc2d.lambda_unit": (
            "Those weights are relative to the base loss's `gradient`, or `absolute`."
        ),
        "hc2d.alpha hc2d.beta hc2d.gamma hc2d.core_mass hc2d.anchor_mass": (
            "The paper's loss weights, and its thresholds q and rho."
        ),
        "hc2d.anchor": "One anchor `per_head`, or one from the `head_mean`.",
        "hc2d.tokens": "Distils DyTox's `shared` task tokens, or the `newest`.",
        "hc2d.diagnose": "Records each loss's gradient norm, and how each phase moves attention.",
        "hc2d.separate.epochs hc2d.separate.learning_rate hc2d.separate.schedule": "Phase I.",
        "hc2d.consolidate.epochs hc2d.consolidate.learning_rate hc2d.consolidate.schedule": (
            "Phase II, unless it runs `during` training."
        ),
        "dytox.distillation dytox.divergence_weight dytox.mixup": (
            "Logit distillation, the divergence loss's weight, and mixup's Beta parameter."
        ),
    },
    "ARCL": {
        "arcl.reading": "Follows the [`released` code or the `paper`](methods.md#arcl).",
        "arcl.axis arcl.order arcl.threshold": (
            "Override one of those choices. The threshold may also be `fixed` at the top 20%."
        ),
        "arcl.maps": "`layerwise` rollout, `naive` rollout or `raw` attention.",
        "arcl.regions": (
            "Protects `attention`, `non_attention` or `random` patches, or all by a `constant`."
        ),
        "arcl.per_head arcl.clip": "One mask per head, and the bound on the gradient ratio.",
    },
    "Other methods": {
        "lwf.weight lwf.temperature icarl.weight icarl.temperature wa.weight wa.temperature "
        "bic.weight bic.temperature e2_lora.distillation": (
            "The distillation's weight and temperature."
        ),
        "bic.held_out": "The fraction of stored images that fits the bias correction.",
        "ewc.weight ewc.cap": "The penalty's weight, and the cap on a parameter's importance.",
        "der.weight": "The auxiliary loss's weight.",
        "derpp.alpha derpp.beta": "The weights of the losses on stored logits and stored labels.",
        "slca.reset_norm": "Resets the final layer norm before training.",
        "l2p.size l2p.length l2p.picks": (
            "Prompts in the pool, tokens per prompt, and prompts per image."
        ),
        "l2p.features": "The head reads the `prompts` or the `class` token.",
        "dualprompt.shared_layers dualprompt.shared_length dualprompt.task_layers "
        "dualprompt.task_length coda_prompt.layers coda_prompt.length": (
            "Each prefix's blocks and length."
        ),
        "l2p.spread l2p.signed dualprompt.spread dualprompt.signed": (
            "Prompts start uniform in ±spread, or from 0 if not signed."
        ),
        "l2p.key_weight dualprompt.key_weight": "The key-matching loss's weight.",
        "coda_prompt.components": "Components per task and block.",
        "inflora.rank sd_lora.rank": "The rank of each task's update.",
        "inflora.energy": "The fraction of the earlier inputs' energy that is protected.",
    },
}
