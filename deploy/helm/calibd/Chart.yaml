apiVersion: v2
name: calibd
description: Monitors the calibration of forecasts, and alerts when it drifts
type: application
version: 0.4.0
appVersion: 0.4.0
