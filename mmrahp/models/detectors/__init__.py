from mmrahp.models.detectors.base import Detections, Detector, get_input_objects

__all__ = ['Detections', 'Detector', 'get_input_objects']
