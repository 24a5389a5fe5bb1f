# SGTR+ with RAHP, SGCls.
_base_ = '../sgtr_vg.py'

model = dict(task='sgcls')
