# OpenMMLab's model index. Metrics are in percent, and each entry's README gives their conditions.
# `Source: measured` marks figures from this code, and `Source: paper` would mark quoted ones.
# A model without results has not been trained.
Collections:
  - Name: RAHP
    README: configs/rahp/README.md
    Paper:
      Title: Relation-aware Hierarchical Prompt for Open-vocabulary Scene Graph Generation
  - Name: HPT
    README: projects/hpt/README.md
    Paper:
      Title: Learning Hierarchical Prompt with Structured Linguistic Knowledge for Vision-Language Models

Models:
  - Name: owlvit_vrd
    In Collection: RAHP
    Config: configs/rahp/owlvit_vrd.py
    README: docs/results.md
    Weights: mmrahp/weights/owlvit_vrd.safetensors
    Metadata: {Source: measured}
    Results:
      - Task: Predicate Classification
        Dataset: VRD (250-image validation subset)
        Metrics: {R@50: 59.2, mR_occurring@50: 22.1, R@100: 59.4}
      - Task: Scene Graph Detection
        Dataset: VRD (250-image validation subset)
        Metrics: {R@50: 35.5, mR_occurring@50: 11.3, R@100: 39.2}
  - Name: siglip_corpus
    In Collection: RAHP
    Config: configs/rahp/siglip_corpus.py
    README: docs/results.md
    Weights: mmrahp/weights/siglip_corpus.safetensors
    Metadata: {Source: measured}
    Results:
      - Task: Predicate Classification
        Dataset: V-COCO (800-image test subset)
        Metrics: {verb_AUC: 84.4, mAP: 90.1}
  - Name: siglip_corpus_novel
    In Collection: RAHP
    Config: configs/rahp/siglip/novel.py
    README: docs/results.md
    Metadata: {Source: measured}
    Results:
      - Task: Predicate Classification
        Dataset: VRD (250-image validation subset)
        Metrics: {base/R@50: 55.7, novel/R@50: 14.2, novel/mR_occurring@50: 18.0}
  - Name: frequency_vrd
    In Collection: RAHP
    Config: configs/rahp/vrd/frequency.py
    README: docs/hosts.md
    Metadata: {Source: measured}
    Results:
      - Task: Predicate Classification
        Dataset: VRD (250-image validation subset)
        Metrics: {R@50: 45.5, mR@50: 9.1}
  - Name: pe_net_vrd
    In Collection: RAHP
    Config: configs/rahp/vrd/pe_net.py
    README: docs/hosts.md
    Metadata: {Source: measured}
    Results:
      - Task: Predicate Classification
        Dataset: VRD (250-image validation subset)
        Metrics: {R@50: 48.2, mR@50: 6.6}
  - Name: sgtr_vrd
    In Collection: RAHP
    Config: configs/rahp/vrd/sgtr.py
    README: docs/hosts.md
    Metadata: {Source: measured}
    Results:
      - Task: Scene Graph Detection
        Dataset: VRD (250-image validation subset)
        Metrics: {R@50: 3.8, R@100: 4.4}
  - Name: pe_net_vg
    In Collection: RAHP
    Config: configs/rahp/pe_net_vg.py
    README: configs/rahp/README.md
    Results: []
  - Name: sgtr_vg
    In Collection: RAHP
    Config: configs/rahp/sgtr_vg.py
    README: configs/rahp/README.md
    Results: []
  - Name: sgtr_oiv6
    In Collection: RAHP
    Config: configs/rahp/sgtr_oiv6.py
    README: configs/rahp/README.md
    Results: []
  - Name: ovsgtr_vg
    In Collection: RAHP
    Config: configs/rahp/ovsgtr_vg.py
    README: configs/rahp/README.md
    Results: []
  - Name: vs3_vg
    In Collection: RAHP
    Config: configs/rahp/vs3_vg.py
    README: configs/rahp/README.md
    Results: []
  - Name: hpt_base_to_new
    In Collection: HPT
    Config: projects/hpt/configs/base_to_new/hpt.py
    README: projects/hpt/README.md
    Metadata: {Source: measured}
    Results:
      - Task: Base-to-New Generalization
        Dataset: EuroSAT
        Metrics: {base: 96.31, new: 77.21, HM: 85.71}
      - Task: Base-to-New Generalization
        Dataset: Flowers102
        Metrics: {base: 97.44, new: 75.82, HM: 85.28}
