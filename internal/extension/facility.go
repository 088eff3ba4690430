package extension

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
)

// Facility is what a bootstrap extension sets up for filters to share. It lasts as long as the proxy.
type Facility interface {
	IsFacility()
}

// Install compiles one of bootstrap_extensions, at ctx. It comes after the static clusters
// and before the listeners, and the proxy is not ready before what it awaits.
func (r *Registry) Install(ctx Context, cfg *corev3.TypedExtensionConfig) {
	if facility := compileAt(ctx.Field("typed_config"), &r.facilities, cfg.GetTypedConfig(), false); facility != nil {
		ctx.facilities = append(ctx.facilities, facility)
	}
}

// Find returns the facility of a type, if the bootstrap installed one.
func Find[F Facility](s *Services) (found F, ok bool) {
	for _, facility := range s.facilities {
		if found, ok = facility.(F); ok {
			break
		}
	}
	return found, ok
}

// Ensure returns the facility of a type that no bootstrap names, and has the first caller make it.
func Ensure[F Facility](s *Services, create func() F) F {
	found, ok := Find[F](s)
	if !ok {
		found = create()
		s.facilities = append(s.facilities, found)
	}
	return found
}
