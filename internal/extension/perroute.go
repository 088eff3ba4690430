package extension

import (
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

// OutrankedAware is a [message.FilterConfig] that may object to a more specific one, which stands at s.
type OutrankedAware interface {
	Outranked(s compile.Scope)
}

// PerRoute returns the named filter's most specific configuration on req's route, or else fallback.
func PerRoute[Config message.FilterConfig](req *message.Request, filter string, fallback Config) Config {
	if req.Info.Route != nil {
		if config, ok := req.Info.Route.FilterConfig(filter).(Config); ok {
			return config
		}
	}
	return fallback
}
