package extension

import "github.com/sendling/sendling/internal/message"

// PerRoute returns the named filter's most specific configuration on req's route, or else fallback.
func PerRoute[Config message.FilterConfig](req *message.Request, filter string, fallback Config) Config {
	if req.Info.Route != nil {
		if config, ok := req.Info.Route.FilterConfig(filter).(Config); ok {
			return config
		}
	}
	return fallback
}
