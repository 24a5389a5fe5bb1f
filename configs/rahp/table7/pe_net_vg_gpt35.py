# PE-NET + RAHP with GPT-3.5-turbo's descriptions; README.md says how to generate the file.
_base_ = '../pe_net_vg.py'

model = dict(
    classifiers=dict(
        rahp=dict(
            bank=dict(_delete_=True, type='FilePromptBank', path='prompts/vg_gpt-3.5-turbo.json')
        )
    )
)
