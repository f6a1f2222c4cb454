// Appended to every source. It encodes a kernel's parameter types as integers in the mangled name
// of a variable, where cuda_cpp.py reads them. It uses reserved identifiers, so that no user macro
// can change them. The numbers match parameters.py.
struct __half;
struct __nv_bfloat16;

namespace __ws_probe {

// One flat list, because name mangling abbreviates a type that has appeared before.
template <int...>
struct __numbers {};
template <int... __left, int... __right>
__device__ __numbers<__left..., __right...> operator+(__numbers<__left...>, __numbers<__right...>);

// Zero for void and for incomplete types.
template <class __t>
__device__ char (&__size_plus_one(char (*)[sizeof(__t)]))[sizeof(__t) + 1];
template <class __t>
__device__ char __size_plus_one(...);

template <class __t, bool = __is_enum(__t)>
struct __describe_element {
  using __type = __numbers<0, sizeof(__size_plus_one<__t>(nullptr)) - 1>;
};
template <class __t>
struct __describe_element<__t, true> : __describe_element<__underlying_type(__t)> {};

#define __WS_ELEMENT(__t, __kind, __size)     \
  template <>                                 \
  struct __describe_element<__t, false> {     \
    using __type = __numbers<__kind, __size>; \
  };
__WS_ELEMENT(signed char, 1, 1)
__WS_ELEMENT(short, 1, 2)
__WS_ELEMENT(int, 1, 4)
__WS_ELEMENT(long, 1, 8)
__WS_ELEMENT(long long, 1, 8)
__WS_ELEMENT(unsigned char, 2, 1)
__WS_ELEMENT(unsigned short, 2, 2)
__WS_ELEMENT(unsigned, 2, 4)
__WS_ELEMENT(unsigned long, 2, 8)
__WS_ELEMENT(unsigned long long, 2, 8)
__WS_ELEMENT(__half, 3, 2)
__WS_ELEMENT(float, 3, 4)
__WS_ELEMENT(double, 3, 8)
__WS_ELEMENT(bool, 4, 1)
__WS_ELEMENT(__nv_bfloat16, 5, 2)
__WS_ELEMENT(char, 6, 1)

template <int __shape, class __t, int __writes = 1>
struct __describe_target {
  using __type =
      decltype(__numbers<__shape, __writes>() + typename __describe_element<__t>::__type());
};
template <int __shape, class __t>
struct __describe_target<__shape, const __t> : __describe_target<__shape, __t, 0> {};
template <int __shape, class __t>
struct __describe_target<__shape, volatile __t> : __describe_target<__shape, __t> {};
template <int __shape, class __t>
struct __describe_target<__shape, const volatile __t> : __describe_target<__shape, __t, 0> {};

// Two more numbers, which are zero unless the type is a view with values besides its elements.
template <class __t, class = void>
struct __describe_value {
  using __type = __numbers<0, 0>;
};
template <class __t>
struct __describe_value<__t, decltype(void(sizeof(typename __t::__ws_value)))>
    : __describe_element<typename __t::__ws_value> {};

template <class __t, class = void>
struct __describe : __describe_target<0, __t, 0> {};
template <class __t>
struct __describe<__t*> : __describe_target<1, __t> {};
template <class __t>
struct __describe<__t, decltype(void(__t::__ws_shape))>
    : __describe_target<__t::__ws_shape, typename __t::__ws_element> {};

template <class... __ts>
struct __join {
  using __type = __numbers<>;
};
template <class __first, class... __rest>
struct __join<__first, __rest...> {
  using __type =
      decltype(typename __describe<__first>::__type() +
               typename __describe_value<__first>::__type() + typename __join<__rest...>::__type());
};
template <class... __ts>
__device__ typename __join<__ts...>::__type __parameters(void (*)(__ts...));

template <class>
__device__ char __signature;

}  // namespace __ws_probe
