# siglip_corpus without VRD's 21 novel predicates, in any inflection or source.
_base_ = '../siglip_corpus.py'

train_dataloader = dict(
    dataset=dict(
        novel_predicates=[
            'attach to', 'beneath', 'beside', 'carry', 'cover', 'drive', 'eat', 'inside', 'kick',
            'lean on', 'lying on', 'on the top of', 'over', 'park on', 'pull', 'ride', 'sit on',
            'sleep on', 'stand next to', 'walk next to', 'watch', 'lay on',
        ],
        # VRD's base predicates that contain a novel one.
        base_predicates=[
            'walk beside', 'drive on',
        ],
    )
)  # fmt: skip
test_dataloader = dict(dataset=dict(novel_predicates='vrd'))
train_cfg = dict(max_iters=2000)
# These predicates are frequent, unlike those that the whole corpus lacks. They get the share of
# the top predictions that rare base predicates otherwise get.
model = dict(classifier=dict(novel_intercept=-3.35), sources=dict(vrd=dict(min_odds=1e-4)))
