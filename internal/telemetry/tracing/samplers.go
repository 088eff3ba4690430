package tracing

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	samplersv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/tracers/opentelemetry/samplers/v3"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/sendling/sendling/internal/cel"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/runtimekeys"
)

// compileSampler returns nil if the connection manager is to decide.
func (ts *Tracers) compileSampler(s compile.Scope, cfg *corev3.TypedExtensionConfig) sdktrace.Sampler {
	var (
		parentBased  samplersv3.ParentBasedSamplerConfig
		byExpression samplersv3.CELSamplerConfig
		ratio        samplersv3.TraceIdRatioBasedSamplerConfig
	)
	switch s, packed := s.Field("typed_config"), cfg.GetTypedConfig(); {
	case cfg == nil:
	case packed.MessageIs(&samplersv3.AlwaysOnSamplerConfig{}):
		return sdktrace.AlwaysSample()
	case packed.MessageIs(&ratio):
		compile.Unpack(s, packed, &ratio)
		share := ratio.GetSamplingPercentage()
		return sdktrace.TraceIDRatioBased(float64(share.GetNumerator()) / float64(runtimekeys.Denominator(share)))
	case packed.MessageIs(&parentBased):
		if compile.Unpack(s, packed, &parentBased) && parentBased.GetWrappedSampler() == nil {
			s.Fail("no sampler is given for the start of a trace", "set wrapped_sampler")
		}
		return sdktrace.ParentBased(decider{ts.compileSampler(s.Field("wrapped_sampler"), parentBased.GetWrappedSampler())})
	case packed.MessageIs(&byExpression):
		compile.Unpack(s, packed, &byExpression)
		return expressionSampler{cel.CompileXDS(s.Field("expression"), byExpression.GetExpression(), cel.Options{Node: ts.Node})}
	case packed.MessageIs(&samplersv3.DynatraceSamplerConfig{}):
		s.Warn("this sampler is left out, so the connection manager's percentages decide")
	default:
		s.Failf("docs/reference/tracing.md lists the samplers", "type %q is not a sampler", compile.TypeName(packed))
	}
	return nil
}

// expressionSampler samples the requests for which an expression is true.
type expressionSampler struct{ expression *cel.Expression }

func (e expressionSampler) ShouldSample(p sdktrace.SamplingParameters) sdktrace.SamplingResult {
	req := openingOf(p.ParentContext).req
	holds, _ := e.expression.Match(cel.Input{Request: req, Info: req.Info}) // It is false with an error.
	return verdict(p, holds)
}

func (expressionSampler) Description() string { return "CELSampler" }
