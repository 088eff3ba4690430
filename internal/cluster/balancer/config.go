package balancer

import (
	"math"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	leastrequestv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/least_request/v3"
	randomv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/random/v3"
	roundrobinv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/load_balancing_policies/round_robin/v3"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/support"
)

// Tables lists the fields that this package handles.
func Tables() []support.Table {
	return []support.Table{
		support.Honour(&clusterv3.Cluster_CommonLbConfig{}, "healthy_panic_threshold").
			Harmless("every change of endpoints applies at once", "update_merge_window").
			Harmless("it matters only with health checks", "ignore_new_hosts_until_first_hc"),
		support.Honour(&clusterv3.Cluster_RoundRobinLbConfig{}),
		support.Honour(&clusterv3.Cluster_LeastRequestLbConfig{}, "choice_count", "active_request_bias"),
		support.Honour(&clusterv3.LoadBalancingPolicy{}, "policies"),
		support.Honour(&clusterv3.LoadBalancingPolicy_Policy{}, "typed_extension_config"),
		support.Honour(&roundrobinv3.RoundRobin{}),
		support.Honour(&randomv3.Random{}),
		support.Honour(&leastrequestv3.LeastRequest{}, "choice_count", "active_request_bias", "selection_method"),
	}
}

// Compile returns the options that the cluster at s asks for.
func Compile(s compile.Scope, cfg *clusterv3.Cluster) Options {
	opts := DefaultOptions()
	if threshold := cfg.GetCommonLbConfig().GetHealthyPanicThreshold(); threshold != nil {
		opts.PanicThreshold = math.Trunc(threshold.GetValue())
	}
	opts.Overprovisioning = compile.Uint32(cfg.GetLoadAssignment().GetPolicy().GetOverprovisioningFactor(), opts.Overprovisioning)

	switch {
	case cfg.GetLoadBalancingPolicy() != nil:
		opts.setTypedPolicy(s.Field("load_balancing_policy").Field("policies"), cfg.GetLoadBalancingPolicy().GetPolicies())
	case cfg.GetLbPolicy() == clusterv3.Cluster_LEAST_REQUEST:
		tuning := cfg.GetLeastRequestLbConfig()
		opts.setLeastRequest(s.Field("least_request_lb_config"), tuning.GetChoiceCount(), tuning.GetActiveRequestBias())
		return opts
	case cfg.GetLbPolicy() == clusterv3.Cluster_RANDOM:
		opts.Policy = Random
	case cfg.GetLbPolicy() == clusterv3.Cluster_LOAD_BALANCING_POLICY_CONFIG:
		s.Field("lb_policy").Fail("no policy is given", "set load_balancing_policy, or remove this field")
	}
	if cfg.GetLeastRequestLbConfig() != nil {
		s.Field("least_request_lb_config").Warn("it applies only with lb_policy: LEAST_REQUEST and no load_balancing_policy")
	}
	return opts
}

// setTypedPolicy takes the first policy of the list that we know.
func (o *Options) setTypedPolicy(s compile.Scope, policies []*clusterv3.LoadBalancingPolicy_Policy) {
	for i, policy := range policies {
		packed := policy.GetTypedExtensionConfig().GetTypedConfig()
		switch least := new(leastrequestv3.LeastRequest); {
		case packed.MessageIs(&roundrobinv3.RoundRobin{}):
			o.Policy = RoundRobin
		case packed.MessageIs(&randomv3.Random{}):
			o.Policy = Random
		case packed.MessageIs(least):
			at := s.Index(i).Field("typed_extension_config").Field("typed_config")
			compile.Unpack(at, packed, least)
			o.setLeastRequest(at, least.GetChoiceCount(), least.GetActiveRequestBias())
			if least.GetSelectionMethod() == leastrequestv3.LeastRequest_FULL_SCAN {
				o.Choices = math.MaxUint32
			}
		default:
			continue
		}
		return
	}
	s.Fail("no supported policy is listed", "list the round_robin, least_request or random policy")
}

func (o *Options) setLeastRequest(s compile.Scope, choices *wrapperspb.UInt32Value, bias *corev3.RuntimeDouble) {
	o.Policy = LeastRequest
	o.Choices = compile.Uint32(choices, o.Choices)
	if bias != nil {
		o.Bias = bias.GetDefaultValue()
	}
	if o.Bias < 0 || math.IsNaN(o.Bias) {
		s.Field("active_request_bias").Field("default_value").Failf("write 0 or more", "%v is not a usable bias", o.Bias)
	}
}
